"""Every study, in one report.

    python launch.py

This takes about three minutes on two cores, and downloads nothing. Expect the path of a report with
each study's figures and verdicts.
"""

STUDIES = (
    "zero_init",
    "xor_depth",
    "batchnorm_dln",
    "batchnorm_vgg",
    "init_activation",
    "landscape",
)
