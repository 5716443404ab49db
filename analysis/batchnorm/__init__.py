"""What the two BatchNorm studies share. Import it as `research.analysis.batchnorm`.

Its modules import each other by relative names, so a copy of this folder works on its own.
"""
