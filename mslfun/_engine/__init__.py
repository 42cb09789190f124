"""The one implementation of a step, which the functional API and the Keras adapter both call."""
