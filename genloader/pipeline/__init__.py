"""What does the user write? Sources, transforms, and the ways to combine them."""
