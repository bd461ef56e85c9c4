"""Every drill, by its name on the command line."""

from .budgets import BUDGETS
from .deaths import DEATHS
from .deploys import DEPLOY_DRILLS
from .drills import OUTAGES
from .hangs import HANGS

DRILLS = OUTAGES | DEATHS | DEPLOY_DRILLS | BUDGETS | HANGS
