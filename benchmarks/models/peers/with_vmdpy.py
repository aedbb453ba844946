"""vmdpy on each row of a .npy file. The other arguments are the modes, alpha and the tolerance."""

import json
import sys
import time

import numpy as np
from vmdpy import VMD

windows, modes, (alpha, tolerance) = np.load(sys.argv[1]), int(sys.argv[2]), map(float, sys.argv[3:])
start_time = time.perf_counter()
results = [VMD(window, alpha, 0, modes, 0, 1, tolerance) for window in windows]
seconds = time.perf_counter() - start_time
sorted_modes = [window_modes[np.argsort(centers[-1])].tolist() for window_modes, _, centers in results]
print(json.dumps({"seconds": seconds, "modes": sorted_modes}))
