# @package dataloader
# Dataset order, the same in every epoch.
sampler_type: single
