"""Looking inside a compiled program: its report, profile, explanation and verification."""
