"""Measures Weft's Python interfaces beside NIXL, Mooncake and Gloo. Run it with `./run versus-engines`."""
