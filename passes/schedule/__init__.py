"""The passes from Graph IR to Schedule IR: layouts, packing, fusion, plans and memory."""
