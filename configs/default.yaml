# DINOv2 ViT-S/14 up to its eighth block. The other presets list only what they change.
backbone: vit_small_patch14_reg4_dinov2.lvd142m
layers: []  # Chosen from the backbone: blocks 2, 5 and 7.
normalize: true
context: auto
precision: bfloat16
image_size: 336
crop: null
resample: halving
max_shrink: 4
views: auto

method: greedy
ratio: null
max_size: 16384
whiten: 0.5
dimensions: 384
screen: true

checks: auto
top_patches: 6
