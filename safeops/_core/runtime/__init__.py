"""What is in force, and what happens to a call, a waiting fault and an optimizer step."""
