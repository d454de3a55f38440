use crate::draw_normal;
use fulmen_sys::rng;
use std::sync::atomic::{AtomicBool, Ordering};
use tch::kind::{FLOAT_CPU, INT64_CPU};
use tch::{Kind, Tensor};

type Draw = fn(Tensor) -> Tensor;

const DRAWS: &[(&str, Draw)] = &[
    ("rand", |_| Tensor::rand([64], FLOAT_CPU)),
    ("randn", |_| Tensor::randn([64], FLOAT_CPU)),
    ("short randn", |_| Tensor::randn([3], FLOAT_CPU)),
    ("randint", |_| Tensor::randint(99, [64], INT64_CPU)),
    ("randint_low", |_| Tensor::randint_low(5, 99, [64], INT64_CPU)),
    ("randperm", |_| Tensor::randperm(64, INT64_CPU)),
    ("rand_out", |x| Tensor::rand_out(&x, x.size())),
    ("rand_like", |x| x.rand_like()),
    ("randn_like", |x| x.randn_like()),
    ("randint_like", |x| x.randint_like(99)),
    ("dropout", |x| x.dropout(0.5, true)),
    ("dropout with a graph", |x| x.set_requires_grad(true).dropout(0.5, true)),
    ("native_dropout", |x| x.native_dropout(0.5, true).0),
    ("feature_dropout", |x| x.feature_dropout(0.5, true)),
    ("alpha_dropout", |x| x.alpha_dropout(0.5, true)),
    ("bernoulli", |x| x.bernoulli()),
    ("bernoulli_p", |x| x.bernoulli_p(0.5)),
    ("multinomial", |x| x.view(-1).multinomial(20, false)),
    ("multinomial with replacement", |x| x.view(-1).multinomial(20, true)),
    ("normal_", |mut x| x.normal_(0.0, 1.0)),
    ("uniform_", |mut x| x.uniform_(0.0, 1.0)),
    ("exponential_", |mut x| x.exponential_(1.0)),
    ("cauchy_", |mut x| x.cauchy_(0.0, 1.0)),
    ("geometric_", |mut x| x.geometric_(0.1)),
    ("log_normal_", |mut x| x.log_normal_(0.0, 1.0)),
    ("random_", |mut x| x.random_to_(99)),
    ("poisson", |x| x.poisson()),
    ("binomial", |x| Tensor::binomial(&(&x * 40), &x)),
    ("gamma", |x| x.internal_standard_gamma()),
    ("dirichlet", |x| x.internal_sample_dirichlet()),
    ("attention", |x| {
        Tensor::scaled_dot_product_attention(&x, &x, &x, None::<Tensor>, 0.5, true, None, false)
    }),
];

#[test]
fn random_ops_are_independent_of_other_threads() {
    let done = AtomicBool::new(false);
    let failures = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                let _ = draw_normal(&[5]);
            }
        });
        let failures = scope.spawn(|| {
            let failures = DRAWS.iter().filter(|(_, draw)| {
                let draw_with_seed = |seed| {
                    let _stream = rng::fork(seed);
                    draw(Tensor::full([4, 8, 4, 4], 0.5, FLOAT_CPU))
                };
                // The seeds differ only in the high bits, which libtorch's seeding discards.
                draw_with_seed(1) != draw_with_seed(1)
                    || draw_with_seed(1) == draw_with_seed(1 | 1 << 40)
            });
            failures.map(|(name, _)| *name).collect::<Vec<_>>()
        });
        let failures = failures.join();
        done.store(true, Ordering::Relaxed);
        failures.unwrap()
    });
    assert!(failures.is_empty(), "{failures:?}");
}

#[test]
fn manual_seed_matches_pytorch() {
    // torch.manual_seed(42); torch.rand(3), torch.randperm(6)
    rng::manual_seed(42);
    let uniform = Vec::<f32>::try_from(Tensor::rand([3], FLOAT_CPU)).unwrap();
    assert_eq!(uniform, [0.88226926, 0.91500396, 0.38286376]);
    assert_eq!(Vec::<i64>::try_from(Tensor::randperm(6, INT64_CPU)).unwrap(), [4, 2, 5, 0, 3, 1]);
}

#[test]
fn nested_forks_restore_outer_stream() {
    rng::reseed(3);
    let expected = [draw_normal(&[3]), draw_normal(&[3])];
    rng::reseed(3);
    assert_eq!(draw_normal(&[3]), expected[0]);
    {
        let _outer = rng::fork(3);
        assert_eq!(draw_normal(&[3]), expected[0]);
        {
            let _inner = rng::fork(4);
            assert_ne!(draw_normal(&[3]), expected[1]);
        }
        assert_eq!(draw_normal(&[3]), expected[1]);
    }
    assert_eq!(draw_normal(&[3]), expected[1]);
}

#[test]
fn consecutive_seeds_give_uniform_first_draws() {
    let first = |seed| {
        rng::reseed(seed);
        Tensor::rand([1], FLOAT_CPU)
    };
    let draws = Tensor::cat(&(0..4000).map(first).collect::<Vec<_>>(), 0);
    assert!((draws.mean(Kind::Double).double_value(&[]) - 0.5).abs() < 0.02);
    assert!((draws.var(true).double_value(&[]) - 1.0 / 12.0).abs() < 0.005);
}
