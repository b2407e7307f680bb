"""Single `.safetensors` files: whole Stable Diffusion models, VAEs and ControlNets.

diffusers' converters rename the tensors. The architecture is read from their names and shapes.
"""
