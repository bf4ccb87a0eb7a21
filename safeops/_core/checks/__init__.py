"""What valid input is, and the words for input that is not. Nothing here has a side effect."""
