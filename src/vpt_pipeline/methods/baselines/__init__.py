"""The paper's five baselines. docs/methods.md lists how each differs from its original publication."""
