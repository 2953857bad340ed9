"""What `convert` makes of GPT-2's linear layer."""

from transformers import pytorch_utils

from finegemm.nn.linear import Dense, Linear


@Linear.register
class Conv1D(Dense, pytorch_utils.Conv1D):
    """Its weight is [in, out]. Libraries tell that by the class, so it must not be a torch.nn.Linear."""

    transposed = True
    nf = property(lambda self: self.out_features)
    nx = property(lambda self: self.in_features)
