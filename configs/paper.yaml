# The recipe of the code published with Roth et al., CVPR 2022.
backbone: wide_resnet50_2.tv_in1k
layers: [layer2, layer3]
normalize: false
context: paper
precision: float32
image_size: 224
crop: 0.875  # 224 of 256.
resample: bilinear
max_shrink: null
views: 1

ratio: 0.1
whiten: 0
dimensions: null
screen: false

checks: [distance]
top_patches: 1
