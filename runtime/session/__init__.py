"""The caller's side of the runtime: sessions, and the programs loaded on them."""
