"""What the self-contained HTML pages share: style, tables and charts."""
