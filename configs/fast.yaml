# ResNet-18, on the coarse grid of its third stage.
backbone: resnet18.tv_in1k
layers: [layer3, layer2]
image_size: 288

max_size: 8192
whiten: 0.3
dimensions: 256
