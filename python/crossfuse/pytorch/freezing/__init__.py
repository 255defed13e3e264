"""The option `freezing`: what depends only on parameters and buffers is computed once, and kept."""
