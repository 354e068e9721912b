"""compare_modules: records a reference's layers, and replays a port against them."""
