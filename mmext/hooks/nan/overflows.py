"""Telling a loss scaler's ordinary overflows from gradients that need a closer look."""


class OverflowJudge:
    """Follows one GradScaler, which finds its scale by raising it until gradients overflow.

    A fault that recurs drives the scale down to where it explains nothing, so it is not excused
    for long.
    """

    def __init__(self) -> None:
        # The scale of the first finite update since the latest skipped one.
        self._settled = 1.0
        self._settling = True
        self._skipped_at: float | None = None  # The scale of the last update, if it was skipped.
        self._accumulated_overflow = False

    def is_ordinary(self, scale: float, *, has_nan: bool) -> bool:
        """Whether gradients that are not finite, of a finite loss, are the scaler's doing."""
        if self._accumulated_overflow:  # Accumulated onto gradients that were already judged.
            return True
        if scale <= 1 or scale == self._skipped_at:
            return False
        # A weight's gradient overflows to infinity. It takes an overflow further up to make a NaN.
        return scale > self._settled or not has_nan

    def note(self, scale: float, *, finite: bool, updates: bool) -> None:
        """Record a backward pass. ``updates`` says that an optimiser step follows."""
        self._accumulated_overflow = not finite and not updates
        if not updates:
            return
        if finite and self._settling:
            self._settled = scale
        self._settling = not finite
        self._skipped_at = None if finite else scale
