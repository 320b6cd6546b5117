"""How a call gets from ``torch.ops.mmext`` to the compiled library. It knows no operator."""
