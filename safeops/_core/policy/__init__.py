"""What settings and patch files ask for."""
