# Overrides conf/base/study.yml with the full protocol: the paper's datasets, five seeds and whole test sets.
# Needs a GPU.

datasets: [thucnews, toutiao, inews, iflytek, csldcp]
budget: []

exhibits:
  figure1:
    note: In the paper the vision-language model is more accurate on all five datasets.
    arms:
      vision-language:   # this environment's backbone, instead of the base design's SigLIP 2
        settings: {backbone: "${runtime_params:backbone,OFA-Sys/chinese-clip-vit-huge-patch14}"}
  table3:   # base-size models, as in the paper
    datasets: [thucnews, toutiao, inews, iflytek, csldcp]
    arms:
      language, zero-shot: &language {settings: {baselines.encoder: hfl/chinese-roberta-wwm-ext}}
      language, soft prompt: *language
      vision-language, zero-shot: &towers {settings: {backbone: chinese_clip}}
      vision-language, soft prompt: *towers
  table4:
    datasets: [iflytek]
  figure4a:
    datasets: [iflytek, csldcp]
    sweep: {values: [0, 1, 5, 20, 40, 60, 80, 100]}
  figure4b:
    datasets: [iflytek, csldcp]
    sweep: {values: [0.1, 0.5, 1, 2, 10, 100]}
  figure5:
    names: [汽车, 家具, 相机, 机械, 园艺, 文化, 艺术, 军事, 科技, 正面情绪]
    settings:
      inversion: {image_size: 224, steps: 1000, learning_rate: 0.025, betas: [0.9, 0.9], anneal: true}
