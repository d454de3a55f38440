use crate::draw_normal;
use fulmen_sys::scoped_ref::{ScopedRef, with_scoped_ref};
use fulmen_sys::{SharedTensor, ops};
use std::panic::{AssertUnwindSafe, catch_unwind};
use tch::{Kind, Tensor};

#[test]
fn shared_tensor_copies_its_input_and_outputs() {
    for kind in [Kind::Float, Kind::Int64, Kind::Bool, Kind::BFloat16] {
        let mut source = (draw_normal(&[3, 5]) * 9).to_kind(kind).tr();
        let expected = source.copy();
        let shared = SharedTensor::new(&source).unwrap();
        let _ = (source.zero_(), shared.to_tensor().zero_());
        assert_eq!((shared.size(), shared.kind()), (&[5, 3][..], kind));
        assert!(shared.to_tensor().equal(&expected));
        let rows = ops::gather_rows(&shared, &[4, 0, 4]).unwrap();
        assert!(rows.equal(&expected.index_select(0, &Tensor::from_slice(&[4_i64, 0, 4]))));
        assert_eq!(ops::gather_rows(&shared, &[]).unwrap().size(), [0, 3]);
        let error = ops::gather_rows(&shared, &[5]).unwrap_err().to_string();
        assert_eq!(error, "row 5 is out of range for a tensor of 5 rows");
    }
    assert!(SharedTensor::new(&draw_normal(&[0, 2])).unwrap().bytes().is_empty());
}

#[test]
fn all_finite_checks_exactly_the_elements_of_a_view() {
    for kind in [Kind::Float, Kind::Double] {
        for (index, non_finite) in [(0, f64::NAN), (40, f64::INFINITY), (76, f64::NEG_INFINITY)] {
            let values = draw_normal(&[77]).to_kind(kind);
            assert!(ops::all_finite(&values).unwrap());
            let _ = values.get(index).fill_(non_finite);
            assert!(!ops::all_finite(&values).unwrap());
            assert!(ops::all_finite(&values.slice(0, 1, None, 2)).unwrap());
        }
    }
}

#[test]
fn item_reads_any_dtype_and_rejects_non_scalars() {
    let values = Tensor::from_slice(&[1.5_f32, 2.0]);
    assert_eq!(ops::item(&values.get(1)).unwrap(), 2.0);
    assert_eq!(ops::item(&values.get(1).view([1, 1]).to_kind(Kind::Int64)).unwrap(), 2.0);
    assert!(ops::item(&values).unwrap_err().to_string().contains("shape [2]"));
}

#[test]
fn scoped_ref_is_exclusive_and_expires_on_panic() {
    let (mut value, mut kept) = (1, ScopedRef::default());
    assert_eq!(kept.with(|v| *v), None);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        with_scoped_ref(&mut value, |reference| {
            kept = reference.clone();
            let nested = reference.with(|_| kept.with(|v| *v));
            let _ = catch_unwind(AssertUnwindSafe(|| reference.with(|_| panic!("in use"))));
            std::panic::panic_any((nested, reference.with(|v| *v)));
        })
    }));
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&(Some(None::<i32>), Some(1))));
    assert_eq!(kept.with(|v| *v), None);
}
