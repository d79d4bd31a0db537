from .identity import Difference as Difference
from .identity import Identity as Identity
from .identity import identify as identify
from .of_stage import NO_FUNCTIONS as NO_FUNCTIONS
from .of_stage import Functions as Functions
from .of_stage import built_on_the_run as built_on_the_run
