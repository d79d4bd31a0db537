"""Files that are added or removed while a run is under way.

At a restore, change.py compares a source's saved inventory with the present one, and looks at where
all copies of the source stood (places.py). The source then goes on by name, or its old order goes
into the history, and older_pass.py runs the passes that have begun in that order.
"""

from ...engine.history import hooks
from .downstream import check_aligned, removal_test
from .older_pass import recipe_for_pass

hooks.recipe_for_pass = recipe_for_pass
hooks.check_aligned = check_aligned
hooks.removal_test = removal_test
