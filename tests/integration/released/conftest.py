import sys
from pathlib import Path

# The stored pickles name the module `samples`, so it has to be importable by that name.
sys.path.append(str(Path(__file__).parent))
