"""What is a sample? Fields, signatures, and the casting of values to them."""
