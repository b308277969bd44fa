"""Let pytest import the scripts as Python runs them, with their folder on the path."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
