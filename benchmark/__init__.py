"""Tools around training. Installed, this package is `cleanmeta.benchmark`."""
