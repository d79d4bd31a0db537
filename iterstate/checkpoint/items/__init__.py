"""How each kind of item is saved and loaded. Start with `handler.py`.

To add a kind, subclass `Handler` in a new file, and list it in `HANDLERS` in `collection.py`.
"""
