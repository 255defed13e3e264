"""What happens on each call of a compiled function."""
