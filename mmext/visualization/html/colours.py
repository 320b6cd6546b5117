"""The colours that all pages share. ``RUNS`` are for two series side by side."""

INK, MUTED, GRID, ALARM = "#1c2433", "#5d687c", "#e8ebf0", "#c62f3e"
RUNS = ("#8793a8", "#2563eb")
