import sys
from pathlib import Path

# In a clone, kernels_ascend lies beside the fusedops package and is not installed with it.
sys.path.append(str(Path(__file__).parents[2]))
