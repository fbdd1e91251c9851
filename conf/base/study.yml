# The experiments and compute budget of `kedro run --pipeline=study`. study/design.py defines the fields.

title: Visual Prompt Tuning for Few-Shot Text Classification, replicated
about: The paper (COLING 2022) inverts each class name into a pseudo image with a frozen vision-language model. It adds
  that image's embedding, the visual prompt, to a tuned embedding of the name, and predicts the most similar class.
  This report repeats its tables and figures, with the published values in grey. Its models, BriVL-large and
  RoBERTa-large, differ from those listed below.
datasets: [thucnews10, toutiao, news_sentiment, iflytek, csldcp]
stand_ins: {thucnews10: thucnews, news_sentiment: inews}   # substitute -> the paper's dataset that it replaces
seeds: 5

budget:   # for two CPU cores. All matching rules apply: the lowest seed limit, and the last value of a setting.
  - settings: {test_rows: 1000, compute.recheck: 0}
  - datasets: [news_sentiment]   # uses the template of inews, because the generic one prompts for a topic
    settings: {template: "这是一条[MASK][MASK]的消息：{text}"}
  - datasets: [toutiao, news_sentiment, iflytek, csldcp]
    seeds: 3
  - methods: [pet, p_tuning]
    seeds: 2
    settings: {baselines.checks: 3}
  - methods: [lm_bff]
    seeds: 1
    settings: {baselines.checks: 2}
  - methods: [efl]
    seeds: 1
    settings: {test_rows: 300, baselines.checks: 2}
  - datasets: [iflytek, csldcp]
    settings: {test_rows: 500, baselines.max_tokens: 64}
  - datasets: [iflytek, csldcp]
    methods: [soft_prompt, pet, p_tuning]
    seeds: 1
    settings: {tuning.steps: 20}
  - datasets: [iflytek, csldcp]
    methods: [efl]
    skip: it encodes each text once per class, so it runs only with --env=paper

setting_labels:   # the report's words for the settings that the budget or a sweep changes
  alpha: weight α
  prompt_length: prompt tokens
  test_rows: test rows
  compute.recheck: margin below which a text is rescored in float32
  tuning.steps: tuning steps
  baselines.checks: validations during training
  baselines.max_tokens: tokens that a fine-tuned baseline reads

exhibits:
  table1:
    title: Table 1. The datasets
    kind: statistics
    paper:
      thucnews: {classes: 14, train: 661785, validation: 83000, test: 83000}
      toutiao: {classes: 15, train: 306688, validation: 38000, test: 38000}
      inews: {classes: 3, train: 3356, validation: 1000, test: 1000}
      iflytek: {classes: 119, train: 6935, validation: 2599, test: 2599}
      csldcp: {classes: 67, train: 536, validation: 536, test: 1784}

  figure1:
    title: Figure 1. Zero-shot, vision-language against language-only
    kind: bars
    note: In the paper the vision-language model is more accurate on all five datasets. Here it is SigLIP 2, because
      the stitched backbone's text tower is a language model.
    claim: {says: "Zero-shot, a vision-language model outperforms a language model", arm: vision-language, over: [language-only]}
    arms:
      vision-language: &vision_language_zero_shot {settings: {method: vpt, backbone: siglip2, k: 0, alpha: 0}}
      language-only: &language_zero_shot {settings: {method: soft_prompt, k: 0}}

  table2:
    title: Table 2. Few-shot accuracy
    note: vpt and multiview have a large instruction-tuned encoder, so their lead over base-size baselines is not that of
      their methods alone. The paper's standard deviations are over five seeds.
      Only multiview also learns from unlabelled texts. pet, lm_bff, efl and p_tuning truncate a long text; the other
      methods use all of it.
    claim:
      - {says: VPT outperforms every baseline, arm: vpt, over: &baselines [soft_prompt, pet, lm_bff, efl, p_tuning]}
      - {says: "VPT is robust: on no dataset is it far below the best baseline", arm: vpt, over: *baselines, tolerance: 3}
    arms:
      soft_prompt: &soft_prompt {settings: {method: soft_prompt}}
      pet: {settings: {method: pet}}
      lm_bff: {settings: {method: lm_bff}}
      efl: {settings: {method: efl}}
      p_tuning: {settings: {method: p_tuning}}
      vpt: &vpt {settings: {method: vpt}}
      multiview: {settings: {method: multiview}}
      tfidf: {settings: {method: tfidf}}
    paper:
      soft_prompt: {thucnews: 64.70 ± 3.64, toutiao: 71.98 ± 1.15, inews: 51.76 ± 1.90, iflytek: 28.92 ± 1.67, csldcp: 37.24 ± 1.40}
      pet: {thucnews: 66.33 ± 1.70, toutiao: 75.75 ± 3.31, inews: 62.10 ± 0.96, iflytek: 33.49 ± 2.44, csldcp: 41.87 ± 0.95}
      lm_bff: {thucnews: 71.56 ± 0.99, toutiao: 76.67 ± 1.24, inews: 63.72 ± 2.25, iflytek: 29.70 ± 1.68, csldcp: 38.23 ± 2.71}
      efl: {thucnews: 70.17 ± 2.12, toutiao: 71.03 ± 2.89, inews: 60.20 ± 5.83, iflytek: 22.80 ± 5.06, csldcp: 42.80 ± 1.45}
      p_tuning: {thucnews: 73.46 ± 2.29, toutiao: 76.56 ± 1.02, inews: 65.96 ± 2.18, iflytek: 32.36 ± 2.63, csldcp: 44.03 ± 1.59}
      vpt: {thucnews: 74.73 ± 0.90, toutiao: 79.24 ± 1.44, inews: 67.20 ± 2.85, iflytek: 34.24 ± 1.35, csldcp: 47.03 ± 0.84}

  figure3a:
    title: Figure 3a. Zero-shot, with and without visual prompts
    kind: bars
    note: In the paper visual prompts add 4.0 points on average.
    claim: {says: Visual prompts add 4.0 points zero-shot, arm: with, over: [without], gain: 4.0}
    arms:
      without: {settings: {method: vpt, k: 0, alpha: 0}}
      with: {settings: {method: vpt, k: 0}}

  figure3b:
    title: Figure 3b. Few-shot, with and without visual prompts
    kind: bars
    note: In the paper visual prompts add 1.7 points on average.
    claim: {says: Visual prompts add 1.7 points few-shot, arm: with, over: [without], gain: 1.7}
    arms:
      without: {settings: {method: vpt, alpha: 0}}
      with: *vpt

  table3:
    title: Table 3. A language model against a vision-language model of its size
    note: Both text encoders have 12 layers and a hidden size of 768. No arm has visual prompts.
      The paper's means are over its five datasets.
    datasets: [thucnews10, toutiao, news_sentiment]   # SigLIP 2 takes too long to tune on a hundred classes
    claim:
      - says: Zero-shot, a vision-language model outperforms a language model of its size
        arm: vision-language, zero-shot
        over: ["language, zero-shot"]
      - says: With soft prompts, a vision-language model outperforms a language model of its size
        arm: vision-language, soft prompt
        over: ["language, soft prompt"]
      - says: Training a language model on the same captions does not close that gap
        arm: vision-language, soft prompt
        over: ["trained on captions, soft prompt"]
    arms:
      language, zero-shot: *language_zero_shot
      language, soft prompt: *soft_prompt
      trained on captions, zero-shot: &captions {absent: it needs BriVL's 22 million captions; we found no release of them}
      trained on captions, soft prompt: *captions
      vision-language, zero-shot: *vision_language_zero_shot
      vision-language, soft prompt: {settings: {method: vpt, backbone: siglip2, alpha: 0}}
    paper:
      language, zero-shot: {mean: 30.39}
      language, soft prompt: {mean: 51.48}
      trained on captions, zero-shot: {mean: 28.88}
      trained on captions, soft prompt: {mean: 51.92}
      vision-language, zero-shot: {mean: 38.85}
      vision-language, soft prompt: {mean: 55.45}

  table4:
    title: Table 4. Ablation of the visual prompt
    note: The paper measures this on iflytek (noise 7.81, half 30.94, full 34.24), and has no text copy.
    claim:
      - {says: An inverted image outperforms a noise image, arm: full inversion, over: [noise image]}
      - {says: A full inversion outperforms one of half the steps, arm: full inversion, over: [half inversion]}
    datasets: [csldcp]
    arms:
      noise image: {settings: {method: vpt, tuning.visual: noise}}
      half inversion: {settings: {method: vpt}, scaled: {inversion.steps: 0.5}}
      full inversion: *vpt
      text copy: {settings: {method: vpt, tuning.visual: text}}
    paper:
      noise image: {iflytek: 7.81}
      half inversion: {iflytek: 30.94}
      full inversion: {iflytek: 34.24}

  figure4a:
    title: Figure 4a. Prompt length
    kind: line
    note: In the paper accuracy peaks near 5 tokens, and falls sharply at 0.
    claim:
      - {says: Five prompt tokens are best, arm: "5"}
      - {says: Five prompt tokens outperform none, arm: "5", over: ["0"]}
    datasets: [csldcp]
    sweep: {setting: prompt_length, values: [0, 1, 5, 20, 50], settings: {method: vpt}}

  figure4b:
    title: Figure 4b. Weight of the visual prompt
    kind: line
    note: In the paper accuracy peaks at 1, and at 100 still outperforms the soft prompt baseline. As there, the temperature
      is fixed, so the weight also scales the logits.
    claim:
      - {says: The weight α = 1 is best, arm: "1"}
      - {says: "At α = 100, VPT still outperforms the soft prompt baseline", arm: "100", over: [soft_prompt], over_exhibit: table2}
    datasets: [csldcp]
    sweep: {setting: alpha, values: [0.1, 1, 10, 100], settings: {method: vpt}}

  figure5:
    title: Figure 5. Pseudo images
    kind: pictures
    note: For visualization, these are inverted with random crops, a low-frequency parameterization and the image tower's
      own text tower. The unregularized inversions that the tables use look like noise.
    names: [汽车, 相机, 家具, 机械, 园艺, 军事]
    settings:
      inversion: {augment: true, smooth: true, image_size: 128, steps: 400, learning_rate: 0.035, initial_deviation: 0.1}

  fewclue:
    title: Validation of the PET baseline on FewCLUE's tnews
    note: Not in the paper. The published value is FewCLUE's, for RoBERTa-base over five splits; this is split 0.
    published_by: FewCLUE
    datasets: [tnews]
    seeds: 1
    arms:
      pet: {settings: {method: pet, test_rows: null}}
    paper:
      pet: {tnews: 54.5 ± 1.2}
