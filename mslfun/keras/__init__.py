"""The Keras adapter. It holds no optimisation maths: it lends the core a loss and variables."""
