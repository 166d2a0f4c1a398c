"""Taking a trained model down to few bits, and measuring what that costs."""
