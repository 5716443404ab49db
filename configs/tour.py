"""Every study, in one report.

python launch.py
"""

STUDIES = (
    "zero_init",
    "xor_depth",
    "batchnorm_dln",
    "batchnorm_vgg",
    "init_activation",
    "landscape",
)
