def favouring_fusion(operation):
    """A cost model under which attention fuses, however the built-in one is calibrated."""
    return operation.seconds / (10 if operation.name == "fused_attention" else 1)
