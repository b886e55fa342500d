"""Times transfers through the KV managers of SGLang, on Weft and on NIXL. It uses the servers of tests/sglang."""
