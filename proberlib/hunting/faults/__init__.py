"""The operation `faults`: makes each call of a request or a reload fail in turn."""
