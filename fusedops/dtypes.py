"""The dtypes that the ops take."""

import torch

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
