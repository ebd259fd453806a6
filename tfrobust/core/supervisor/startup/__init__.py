"""The folder that a supervised Python finds first on its path. It holds `sitecustomize` alone."""
