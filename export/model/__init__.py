"""What a model is, apart from how any checkpoint stores it or any target runs it."""
