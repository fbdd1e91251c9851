# Short names for backbones, and their defaults for the settings that are null in parameters.yml.
# Any other backbone has the defaults of stitched_bert, except `tower`, if image_encoder is set, and else of siglip2.

stitched:
  checkpoint: intfloat/multilingual-e5-large-instruct
  defaults:
    image_encoder: &image_encoder google/siglip2-base-patch16-224
    tower: {kind: sentence}
    prompt_length: 4
    temperature: 0.2
    inversion: {steps: 80, learning_rate: 1.0, image_size: 32}
    tuning: {centre: true, optimizer: normalized}

stitched_bert:
  checkpoint: google-bert/bert-base-chinese
  defaults:
    image_encoder: *image_encoder
    tower: {kind: cloze}
    temperature: 0.2
    inversion: &inversion {steps: 40, learning_rate: 0.3, image_size: 64}
    tuning: {centre: true, optimizer: adam}

siglip2:
  checkpoint: google/siglip2-base-patch16-224
  defaults: &tuned
    alpha: 1.0
    temperature: 0.04
    inversion: *inversion
    tuning: {steps: 50, centre: false, optimizer: adam}

chinese_clip:
  checkpoint: OFA-Sys/chinese-clip-vit-base-patch16
  defaults: *tuned

clip:
  checkpoint: openai/clip-vit-base-patch16
  defaults: *tuned
