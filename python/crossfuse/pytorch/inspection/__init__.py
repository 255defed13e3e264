"""Finding out where a compiled function spends its time, and whether its results are right."""
