"""The statistical constants of the default classifier. `benchmarks.ablation` halves and doubles each one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    # The discriminant. `multiview.ridge`, `name_weight` and `unlabelled_weight` are settings.
    name_norm: float = 1 / 6  # the norm of a class's prior mean, per unit of `multiview.name_weight`
    class_mean_prior_count: float = 10.0  # a class's sample mean has weight w = n / (n + this)
    common_shift_prior: float = 0.3  # shrinks the shared offset from names to texts by sum(w) / (sum(w) + this)
    uncertainty_penalty: float = 0.6  # a class mean's squared norm has the coefficient 1/2 + this * (1 - w)
    logit_scale: float = 30.0  # applied before temperature scaling, and alone if no example can be held out
    class_count_exponent: float = 0.22  # the scale is multiplied by the number of classes to this power
    max_pseudo_count: float = 4.0  # limit on the total weight of pseudo-labels, in mean examples per class
    catch_all_cosine: float = 0.25  # a class such as "other" is predicted if no class name has a higher cosine

    # Kernel ridge regression.
    kernel_ridge: float = 0.1  # the L2 penalty
    term_scale: float = 0.45  # the norm of the term features in a multi-label task; the embeddings have norm 1

    # Model selection, calibration and the class prior.
    label_noise: float = 0.03  # the fraction of labels that the log-loss assumes to be uniformly random
    # Significance levels for rejecting that the labelled examples are a random sample. They favour the uniform prior,
    # because a wrong prior costs far more accuracy.
    two_sample_significance: float = 0.2  # the test against the unlabelled texts
    label_significance: float = 0.05  # the tests on the labels' order and counts


CONSTANTS = Constants()
