# @package dataloader
# A new full shuffle in each epoch.
sampler_type: cyclic
