"""Times the ways of compiling a diffusion transformer."""
