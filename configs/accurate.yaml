# DINOv2 ViT-B/14 with a larger bank.
backbone: vit_base_patch14_reg4_dinov2.lvd142m

max_size: 32768
dimensions: 768
