"""The saver. It knows the state methods and the codec, and nothing of stages."""
