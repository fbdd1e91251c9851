"""Office Open XML workbooks (.xlsx and .xlsm): scanning, editing and writing."""
