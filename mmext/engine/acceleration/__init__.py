"""Making any model faster, by measures that are logged, checked and can be undone."""
